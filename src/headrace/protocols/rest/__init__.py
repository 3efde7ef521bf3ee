"""The REST API, under /v1.

A route is a coroutine in one of the `*_routes` modules, whose annotations name types in `schemas`.
`typed_route` uses them to read and check the request and to write the reply. `openapi` makes the
OpenAPI file from the same types, so the two cannot disagree. `api` lists all the routes.
"""
