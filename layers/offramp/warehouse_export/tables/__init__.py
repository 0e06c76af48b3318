"""The service's side of the table export: the hosted copy, its withdrawal, and delivery to a customer's bucket."""
