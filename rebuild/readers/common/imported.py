"""What is said of every policy that another tool exported."""

BUILT_IN = "all that the file computes, with any normaliser that it holds"
METADATA = "The file's metadata has"
NOT_SEEN = "what the program around the file does, such as scaling observations or clipping its output"
