"""The daemon as a program: settings, supervision, systemd, metrics and preloading."""
