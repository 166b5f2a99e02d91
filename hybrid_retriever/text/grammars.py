"""What counts as a definition in each programming language, as tree-sitter queries.

A @function, a @type and a @declaration of a function get passages of their own, and a @scope only
groups them. A @value stays with the code around it. Each has a @name, and a method may have an
@owner. A @lead, such as a comment, belongs to the definition under it.
"""

import functools
import importlib

from tree_sitter import Language, Query

C = """
(function_definition declarator: [
  (function_declarator declarator: (_) @name)
  (_ (function_declarator declarator: (_) @name))
  (_ (_ (function_declarator declarator: (_) @name)))]
  (#not-match? @name "^[(]")) @function
(struct_specifier name: (_) @name body: (_)) @type
(union_specifier name: (_) @name body: (_)) @type
(enum_specifier name: (_) @name body: (_)) @type
(type_definition type: (_ body: (_)) declarator: (type_identifier) @name) @type
(type_definition type: (_ !body) declarator: (type_identifier) @name) @value
(declaration declarator: [
  (function_declarator declarator: (identifier) @name)
  (_ (function_declarator declarator: (identifier) @name))]) @declaration
(preproc_def name: (_) @name) @value
(preproc_function_def name: (_) @name) @value
(comment) @lead
"""
CPP = """
(class_specifier name: (_) @name body: (_)) @type
(template_parameter_list) @lead
"""
GO = """
(function_declaration name: (_) @name) @function
(method_declaration
  receiver: (_ (_ type: [(type_identifier) @owner (_ . (type_identifier) @owner)
                         (_ (generic_type type: (_) @owner))]))
  name: (_) @name) @function
(type_spec name: (_) @name) @type
(const_spec name: (identifier) @name) @value
(source_file (var_declaration (var_spec name: (identifier) @name) @value))
(comment) @lead
"""
JAVA = """
(method_declaration name: (_) @name) @function
(constructor_declaration name: (_) @name) @function
(class_declaration name: (_) @name) @type
(interface_declaration name: (_) @name) @type
(enum_declaration name: (_) @name) @type
(record_declaration name: (_) @name) @type
(annotation_type_declaration name: (_) @name) @type
[(line_comment) (block_comment)] @lead
"""
JAVASCRIPT = """
(function_declaration name: (_) @name) @function
(generator_function_declaration name: (_) @name) @function
(method_definition name: (_) @name) @function
(variable_declarator name: (identifier) @name
  value: [(arrow_function) (function_expression !name)]) @function
(function_expression name: (_) @name) @function
(pair key: (property_identifier) @name
  value: [(arrow_function body: (statement_block)) (function_expression !name)]) @function
(assignment_expression left: (member_expression property: (_) @name (#not-eq? @name "exports"))
  right: [(arrow_function) (function_expression !name)]) @function
(class_body (_ . (property_identifier) @name value: (arrow_function)) @function)
(class_declaration name: (_) @name) @type
(class name: (_) @name) @type
(export_statement (lexical_declaration (variable_declarator name: (identifier) @name) @value))
[(comment) (decorator)] @lead
"""
TYPESCRIPT = """
(abstract_class_declaration name: (_) @name) @type
(interface_declaration name: (_) @name) @type
(enum_declaration name: (_) @name) @type
(type_alias_declaration name: (_) @name) @type
(function_signature name: (_) @name) @declaration
"""
PYTHON = """
(function_definition name: (_) @name) @function
(class_definition name: (_) @name) @type
(module (expression_statement (assignment left: (identifier) @name) @value))
[(comment) (decorator)] @lead
"""
RUST = """
(function_item name: (_) @name) @function
(function_signature_item name: (_) @name) @function
(macro_definition name: (_) @name) @function
(struct_item name: (_) @name) @type
(enum_item name: (_) @name) @type
(union_item name: (_) @name) @type
(trait_item name: (_) @name) @type
(impl_item type: [(type_identifier) @name (_ type: (_) @name)]) @scope
(const_item name: (_) @name) @value
(static_item name: (_) @name) @value
(source_file (type_item name: (_) @name) @value)
[(line_comment) (block_comment) (attribute_item)] @lead
"""
# The grammar's package and function, and the query.
GRAMMARS = {
    "c": ("c", "language", C),
    "cpp": ("cpp", "language", C + CPP),
    "go": ("go", "language", GO),
    "java": ("java", "language", JAVA),
    "javascript": ("javascript", "language", JAVASCRIPT),
    "python": ("python", "language", PYTHON),
    "rust": ("rust", "language", RUST),
    "tsx": ("typescript", "language_tsx", JAVASCRIPT + TYPESCRIPT),
    "typescript": ("typescript", "language_typescript", JAVASCRIPT + TYPESCRIPT),
}


@functools.cache
def grammar(name: str) -> tuple[Language, Query]:
    package, function, query = GRAMMARS[name]
    module = importlib.import_module(f"tree_sitter_{package}")
    language = Language(getattr(module, function)())
    return language, Query(language, query)
