"""The two codecs: entries over a threshold with their wire format, and whole arrays rounded to six bits."""
