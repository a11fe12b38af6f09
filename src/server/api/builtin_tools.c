#include "server/api/builtin_tools.h"

#include "base/common.h"

#include <string.h>

#define JSON(...) #__VA_ARGS__

/* clang-format off */
static const builtin_tool tools[] = {
    {
        .type = "bash_",
        .name = "bash",
        .description = "Runs a command in a bash session that lasts between calls. Set restart to begin a new one.",
        .parameters = JSON({"type": "object", "properties": {
            "command": {"type": "string"}, "restart": {"type": "boolean"}}}),
    },
    {
        .type = "text_editor_",
        .name = "str_replace_based_edit_tool",
        .description = "Reads and edits files. view shows a file or a folder. create writes file_text. str_replace "
                       "changes the only occurrence of old_str to new_str. insert adds insert_text after insert_line.",
        .parameters = JSON({"type": "object", "required": ["command", "path"], "properties": {
            "command": {"enum": ["view", "create", "str_replace", "insert"]}, "path": {"type": "string"},
            "view_range": {"type": "array", "items": {"type": "integer"}}, "file_text": {"type": "string"},
            "old_str": {"type": "string"}, "new_str": {"type": "string"},
            "insert_line": {"type": "integer"}, "insert_text": {"type": "string"}}}),
    },
    {
        .type = "memory_",
        .name = "memory",
        .description = "Keeps notes between conversations, as files under /memories. view shows a file or a folder. "
                       "create writes file_text. str_replace changes old_str to new_str. insert adds insert_text "
                       "after insert_line. delete removes path. rename moves old_path to new_path.",
        .parameters = JSON({"type": "object", "required": ["command"], "properties": {
            "command": {"enum": ["view", "create", "str_replace", "insert", "delete", "rename"]},
            "path": {"type": "string"}, "view_range": {"type": "array", "items": {"type": "integer"}},
            "file_text": {"type": "string"}, "old_str": {"type": "string"}, "new_str": {"type": "string"},
            "insert_line": {"type": "integer"}, "insert_text": {"type": "string"},
            "old_path": {"type": "string"}, "new_path": {"type": "string"}}}),
    },
    {
        .type = "local_shell",
        .name = "local_shell",
        .description = "Runs a program. command lists the program and its arguments.",
        .parameters = JSON({"type": "object", "required": ["command"], "properties": {
            "command": {"type": "array", "items": {"type": "string"}},
            "working_directory": {"type": "string"}, "timeout_ms": {"type": "integer"}}}),
        .item_type = "local_shell_call",
        .payload_key = "action",
        .payload_defaults = JSON({"type": "exec", "env": {}}),
        .item_fields = "",
    },
    {
        .type = "shell",
        .name = "shell",
        .description = "Runs shell commands in order, and returns the output and the exit status of each.",
        .parameters = JSON({"type": "object", "required": ["commands"], "properties": {
            "commands": {"type": "array", "items": {"type": "string"}}, "timeout_ms": {"type": "integer"}}}),
        .item_type = "shell_call",
        .payload_key = "action",
        .payload_defaults = "{}",
        .item_fields = "",
    },
    {
        .type = "apply_patch",
        .name = "apply_patch",
        .description = "Creates, changes or deletes one file. To create one, diff has its lines, each after a +. To "
                       "change one, diff has hunks that begin with @@, whose lines begin with a space, a - or a +. "
                       "To delete one, diff is empty.",
        .parameters = JSON({"type": "object", "required": ["type", "path", "diff"], "properties": {
            "type": {"enum": ["create_file", "update_file", "delete_file"]},
            "path": {"type": "string"}, "diff": {"type": "string"}}}),
        .item_type = "apply_patch_call",
        .payload_key = "operation",
        .payload_defaults = "{}",
        .item_fields = "",
    },
    {
        .type = "tool_search",
        .name = "tool_search",
        .description = "Finds further tools, and makes them available.",
        .parameters = JSON({"type": "object", "required": ["query"], "properties": {"query": {"type": "string"}}}),
        .item_type = "tool_search_call",
        .payload_key = "arguments",
        .payload_defaults = "{}",
        .item_fields = ",\"execution\":\"client\"",
    },
};
/* clang-format on */

const builtin_tool *builtin_tool_of_type(const char *type)
{
    for (const builtin_tool *tool = tools; tool < tools + COUNT_OF(tools); tool++) {
        size_t length = strlen(tool->type);
        if (strncmp(type, tool->type, length) == 0 && (type[length] == '\0' || tool->type[length - 1] == '_'))
            return tool;
    }
    return NULL;
}

const builtin_tool *builtin_tool_of_item(const char *item_type)
{
    for (const builtin_tool *tool = tools; tool < tools + COUNT_OF(tools); tool++)
        if (tool->item_type && strcmp(item_type, tool->item_type) == 0)
            return tool;
    return NULL;
}
