"""The routes that manage the cluster, its models and its nodes.

A route's `name` is part of its operation ID in the OpenAPI document, so it is public.
"""
