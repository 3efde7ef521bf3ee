"""One shard's part in work that spans several.

A rule is atomic only within its shard. So `headrace.cluster` carries out wider work as a series of
rules, each of which is safe to repeat. `fan_out_publish` has those for a publish that reaches
several shards, and `stage_registry` those that decide a commit of stages once for all shards.
"""
