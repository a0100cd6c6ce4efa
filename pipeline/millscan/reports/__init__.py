"""Self-contained HTML reports and certificates, and the templates that all pages share."""
