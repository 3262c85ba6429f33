"""Folders of images, with their labels and their preprocessing."""
