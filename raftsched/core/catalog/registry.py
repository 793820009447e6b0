"""Every command and query of the catalog."""

from raftsched.core.catalog import changes, members, settings_commands

# A line for each module.
# fmt: off
Command = (
    members.ReplaceMap
    | settings_commands.SetTenant | settings_commands.SetQueue | settings_commands.SetType
)
Query = (
    changes.GetVersion | changes.ReadChanges | changes.ReadRecords
    | members.ReadMap
)
# fmt: on
