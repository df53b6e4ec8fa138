"""Grammars of the kinds that agents send with custom tools."""

# The language of Codex's apply_patch.
APPLY_PATCH = """start: opening file+ closing
opening: "*** Begin Patch" LF
closing: "*** End Patch" LF?

file: added | deleted | updated
added: "*** Add File: " path LF new_line+
deleted: "*** Delete File: " path LF
updated: "*** Update File: " path LF moved? edits?

path: /(.+)/
new_line: "+" /(.*)/ LF -> line

moved: "*** Move to: " path LF
edits: (heading | edit)+ at_end?
heading: ("@@" | "@@ " /(.+)/) LF
edit: ("+" | "-" | " ") /(.*)/ LF
at_end: "*** End of File" LF

%import common.LF
"""
PATCH = """*** Begin Patch
*** Add File: docs/a b.md
+# Café "du port" \\n 😀
+
+\t</div> ]<] <|
*** Delete File: old.txt
*** Update File: tide.py
*** Move to: sea.py
@@
@@ def height():
-    return a < b\r
+    return '*** End Patch'
\x20
*** End of File
*** End Patch
"""
# It ends with a terminal that matches anything.
SCRIPT = r"""
start: with_options  // A comment.
     | SOURCE
with_options: OPTIONS NEWLINE SOURCE
OPTIONS: /[ \t]*\/\/ @exec:[^\r\n]*/
NEWLINE: /\r?\n/
SOURCE: /[\s\S]+/
"""
SUMS = """
?start: sum
sum: term ("+" term)*
term: INT | "(" sum ")"
%import common.INT
%ignore " "
"""
