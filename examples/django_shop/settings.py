import os

INSTALLED_APPS = ["raftsched.django", "shop"]
TASKS = {"default": {"BACKEND": "raftsched.django.Backend"}}

DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": os.environ.get("SHOP_DATABASE", "shop.db"),
        # Several threads write, and with this they wait for each other instead of failing.
        "OPTIONS": {"transaction_mode": "IMMEDIATE"},
    }
}
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
