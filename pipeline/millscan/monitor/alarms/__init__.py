"""Messages to the plant about severe defects and verdicts. Only live lines send them."""
