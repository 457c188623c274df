"""The Jinja templates, installed as `fuser.codegen_templates`."""
