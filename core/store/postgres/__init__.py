"""The store in a PostgreSQL database, which any number of machines may share. `schema` has the tables."""
