"""Every command and query of the catalog."""

from raftsched.core.catalog import alerts, apps, audit, changes, members, settings_commands, tokens

# A line for each module.
# fmt: off
Command = (
    members.ReplaceMap
    | settings_commands.SetTenant | settings_commands.SetQueue | settings_commands.SetType
    | tokens.CreateToken | tokens.RevokeToken
    | apps.ReportRelease
    | audit.Audit | audit.AnnounceCall | audit.SettleCalls
    | alerts.GiveNotice | alerts.PutWebhook | alerts.DeleteWebhook | alerts.NoteCall
    | alerts.TestWebhooks | alerts.NoteRejection
)
Query = (
    changes.GetVersion | changes.ReadChanges | changes.ReadRecords
    | members.ReadMap
    | tokens.ListTokens
    | audit.ListAudit | audit.ListPendingCalls
    | alerts.ListAlerts | alerts.ListWebhooks
)
# fmt: on
