"""Which rows make an item, and how items are drawn."""
