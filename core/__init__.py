"""Rules and storage. Only the PostgreSQL store starts threads, for its connections and leases."""
