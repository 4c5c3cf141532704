"""Static HTML reports, and the browser assets of the reports and the dashboard."""
