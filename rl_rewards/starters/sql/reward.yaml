# 1 if the reply's query returns the same rows as the reference's, on databases/DB_ID/DB_ID.sqlite.
type: sql
databases: databases
