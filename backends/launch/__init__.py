"""The short path of `kernel[grid](...)`, for a call whose variant is already loaded.

`path` leads a launch to the C module in `native/`, which does what every launch needs. `function`, `decorators`,
`launcher`, `memos` and `lookups` work out for it what is needed once, and `settings` hands them over.
`building` gets the module.
"""
