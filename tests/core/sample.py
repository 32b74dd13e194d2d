import enum

import knobs


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Base:
    pass


class Derived(Base):
    pass


class app_knobs(knobs.base_knobs):
    flag = knobs.env_bool("APP_FLAG")
    maybe = knobs.env_opt_bool("APP_MAYBE")
    workers = knobs.env_int("APP_WORKERS", 4, min=1, max=64, aliases=("threads", "APP_THREADS"))
    limit = knobs.env_opt_int("APP_LIMIT")
    ratio = knobs.env_float("APP_RATIO", 0.5)
    title = knobs.env_str("APP_TITLE", "plain")
    note = knobs.env_opt_str("APP_NOTE")
    level = knobs.env_choice("APP_LEVEL", 2, (0, 1, 2))
    colour = knobs.env_choice("APP_COLOUR", Colour.RED, Colour)
    tags = knobs.env_list("APP_TAGS")
    root = knobs.env_path("APP_ROOT", "~/app")
    logs = knobs.env_path("APP_LOGS", lambda app: f"{app.root}/logs")
    search = knobs.env_path_list("APP_SEARCH")
    quota = knobs.env_size("APP_QUOTA", "1kB")
    wait = knobs.env_duration("APP_WAIT", "30s")
    token = knobs.env_secret("APP_TOKEN")
    plugin = knobs.env_class("APP_PLUGIN", "Base")
    hook = knobs.env_hook()
