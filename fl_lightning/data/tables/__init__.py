"""Reading tables as spreadsheets save them."""
