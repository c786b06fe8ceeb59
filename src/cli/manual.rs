//! qosctl(8) from the same definitions as `--help`, with every command on the one page.

use clap::{Arg, Command};

const HEAD: &str = include_str!("manual-head.roff");
const TAIL: &str = include_str!("manual-tail.roff");
const WIDTH: usize = 72;

pub fn page(cli: Command) -> String {
    let mut cli = cli.disable_help_subcommand(true);
    cli.build();
    let mut page = format!("{HEAD}.SH COMMANDS\n");
    for command in cli.get_subcommands().filter(|command| !command.is_hide_set()) {
        let operands: String = command.get_positionals().map(|operand| format!(" {}", operand_name(operand))).collect();
        page += &format!(".SS \"{}{operands}\"\n", command.get_name());
        let about = command.get_long_about().or(command.get_about()).map(ToString::to_string).unwrap_or_default();
        page += &about.split("\n\n").map(paragraph).collect::<Vec<_>>().join(".PP\n");
        page.extend(command.get_arguments().filter(|argument| !argument.is_global_set()).filter_map(entry));
    }
    page += ".SH GLOBAL OPTIONS\n";
    page.extend(cli.get_arguments().filter_map(entry));
    page + TAIL
}

fn value_name(argument: &Arg) -> String {
    argument.get_value_names().and_then(|names| names.first()).map(ToString::to_string).unwrap_or_default()
}

fn operand_name(operand: &Arg) -> String {
    let repeats = operand.get_num_args().is_some_and(|count| count.max_values() > 1);
    let name = value_name(operand) + if repeats { "..." } else { "" };
    if operand.is_required_set() { name } else { format!("[{name}]") }
}

fn entry(argument: &Arg) -> Option<String> {
    if argument.is_hide_set() || argument.get_id() == "help" {
        return None;
    }
    let takes_value = argument.get_action().takes_values();
    let flags = argument
        .get_short()
        .map(|short| format!("-{short}"))
        .into_iter()
        .chain(argument.get_long().map(|long| format!("--{long}")));
    let flags: Vec<String> = flags.map(|flag| format!("\\fB{}\\fR", flag.replace('-', "\\-"))).collect();
    let value = if takes_value { format!(" \\fI{}\\fR", value_name(argument)) } else { String::new() };

    let help = argument.get_long_help().or(argument.get_help()).map(ToString::to_string).unwrap_or_default();
    let mut sentences = Vec::from_iter(help.split_terminator("\n\n").map(String::from));
    let choices = argument.get_possible_values();
    if choices.iter().any(|choice| choice.get_help().is_some()) {
        sentences.extend(
            choices.iter().map(|choice| format!("`{}`: {}", choice.get_name(), choice.get_help().unwrap_or_default())),
        );
    } else if takes_value && !choices.is_empty() {
        sentences.push(format!(
            "One of {}",
            choices.iter().map(|choice| format!("`{}`", choice.get_name())).collect::<Vec<_>>().join(", ")
        ));
    }
    sentences.extend(
        argument
            .get_default_values()
            .iter()
            .filter(|_| takes_value)
            .map(|value| format!("Default: `{}`", value.display())),
    );
    sentences.extend(argument.get_env().map(|name| format!("Environment: `{}`", name.display())));
    let separator = if choices.iter().any(|choice| choice.get_help().is_some()) { ".br\n" } else { "" };
    let body = sentences.iter().map(|sentence| paragraph(sentence)).collect::<Vec<_>>().join(separator);
    Some(format!(".TP\n{}\n{body}", (flags.join(", ") + &value).trim_start()))
}

/// Filled lines of roff, with `code` in bold and a closing full stop.
fn paragraph(text: &str) -> String {
    let bold = |(index, part): (usize, &str)| {
        if index % 2 == 1 { format!("\\fB{}\\fR", part.replace('-', "\\-")) } else { part.into() }
    };
    let text = text.trim().trim_end_matches('.').replace('\\', "\\e").replace("--", "\\-\\-");
    let text: String = text.split('`').enumerate().map(bold).chain([".".into()]).collect();
    let mut lines: Vec<String> = Vec::new();
    for word in text.replace("\\\\-", "\\-").split_whitespace() {
        match lines.last_mut().filter(|line| line.len() + word.len() < WIDTH) {
            Some(line) => line.extend([" ", word]),
            // At a line's start, these would begin a request.
            None => lines.push(if word.starts_with(['.', '\'']) { format!("\\&{word}") } else { word.into() }),
        }
    }
    lines.join("\n") + "\n"
}
