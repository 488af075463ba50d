"""What can be done to a session or to a user. Each operation joins the rules to a store, and `table` lists them all.

An operation is a function of an `OpenSession` and a request. The SessionActor calls it between the store's `begin` and
`end`, so its state is current. If a write raises Stale, the actor catches up and calls it again.
"""
