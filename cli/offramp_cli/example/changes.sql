-- Changes rows of the large account, as a day of use would. Neither table records when a row changed.

update identities set traits = traits || '{"country": "AT"}' where tenant_id = 'bikeshop' and id % 20 = 0;

delete from conversion_items
where id % 100 = 0 and conversion_id in (select id from conversions where tenant_id = 'bikeshop');
