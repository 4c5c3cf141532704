"""The `nextapp lookup` service, which serves the predictions topic over HTTP."""
