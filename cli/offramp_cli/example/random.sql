-- Functions for the data generators. PostgreSQL inlines them, and drops them when the connection closes.

create or replace function pg_temp.random_int(n integer) returns integer language sql volatile
return floor(random() * n);

create or replace function pg_temp.random_choice(choices text[]) returns text language sql volatile
return choices[1 + floor(random() * random() * cardinality(choices))];

create or replace function pg_temp.today() returns timestamptz language sql stable
return current_setting('example.today')::timestamptz;

create or replace function pg_temp.random_time(days integer) returns timestamptz language sql volatile
return pg_temp.today() - floor(1 + random() * days * 86400000) * interval '1 millisecond';

-- Every value that must not be exported has this prefix, so that a test can search an export for leaks.
create or replace function pg_temp.random_secret() returns text language sql volatile
return 'SECRET-' || md5(random()::text);
