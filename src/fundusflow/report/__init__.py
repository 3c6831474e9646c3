"""Writers of tables, figures, the HTML report and the manifest."""
