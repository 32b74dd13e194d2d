"""Presets: winners without timings, which a library ships and which hold across edits and Triton releases.

`preset_file` has the format, `finding` the files that apply to a kernel, and `matching` the winner for a call.
`passed_checks` spares a later start the check of a winner.
"""
