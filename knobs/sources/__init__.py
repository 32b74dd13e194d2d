"""Where settings come from and go to: files, profiles, the schema, pydantic models and the reference."""
