//! A diff as text, Markdown or JSON.

mod effects;

use serde_json::json;

use crate::diff::{Detail, Diff, Difference, Verb};
use crate::plan::Cost;
use crate::report::diagnostics::printable;
use crate::report::{BOLD, DIM, GREEN, RED, YELLOW, tc};
use crate::units::count;

/// Under one heading, without `-v`.
const MOST_SHOWN: usize = 40;

fn price(cost: Cost) -> &'static str {
    match cost {
        Cost::Nothing => "nothing",
        Cost::Queue => "one class's queue",
        Cost::Flush => "what the device has queued",
        Cost::Rebuild => "a rebuild",
    }
}

fn heading(change: &Difference) -> String {
    match (&change.interface, change.direction) {
        (Some(interface), Some(direction)) => format!("{interface} {direction}"),
        (Some(device), None) => device.clone(),
        (None, _) => "firewall".into(),
    }
}

fn settings(change: &Difference) -> String {
    let one = |Detail { name, from, to, .. }: &Detail| match (from, to) {
        (Some(from), Some(to)) => format!("{name} {from} → {to}"),
        (Some(from), None) if change.action == Verb::Change => format!("{name} {from} → none"),
        (Some(value), None) | (None, Some(value)) if value == "yes" => name.clone(),
        (Some(value), None) | (None, Some(value)) => format!("{name} {value}"),
        (None, None) => name.clone(),
    };
    change.settings.iter().map(one).collect::<Vec<_>>().join(", ")
}

/// Each heading, the changes shown under it, and the number left out. Costly changes always show.
fn groups<'a>(diff: &'a Diff, verbose: bool) -> impl Iterator<Item = (String, Vec<&'a Difference>, usize)> {
    diff.changes.chunk_by(|a, b| (&a.interface, a.direction) == (&b.interface, b.direction)).map(move |changes| {
        let mut room = [MOST_SHOWN; 2];
        let fits = |change: &&Difference| {
            let room = &mut room[usize::from(change.cost > Cost::Nothing)];
            verbose || std::mem::replace(room, room.saturating_sub(1)) > 0
        };
        let shown: Vec<&Difference> = changes.iter().filter(fits).collect();
        let hidden = changes.len() - shown.len();
        (heading(&changes[0]), shown, hidden)
    })
}

fn summary(diff: &Diff) -> String {
    let queues = diff.changes.iter().filter(|change| change.cost == Cost::Queue).count();
    let cost = if diff.cost() == Cost::Queue && queues > 1 {
        format!("the queues of {queues} classes")
    } else {
        price(diff.cost()).into()
    };
    let has_new_rules = diff.steps.iter().any(|step| step.table().is_some()) && diff.most_rules > 0;
    let walk = if has_new_rules {
        format!(" A packet meets at most {}.", count(diff.most_rules, "rule"))
    } else {
        String::new()
    };
    format!("{} in {}, costing {cost}.{walk}", count(diff.changes.len(), "change"), count(diff.steps.len(), "step"))
}

pub fn text(diff: &Diff, verbose: bool) -> String {
    if diff.is_empty() {
        return "No difference.\n".into();
    }
    let mut out = String::new();
    for (heading, changes, hidden) in groups(diff, verbose) {
        out += &format!("{BOLD}{heading}{BOLD:#}\n");
        for change in changes {
            let (sign, colour) = match change.action {
                Verb::Add => ('+', GREEN),
                Verb::Change => ('~', YELLOW),
                Verb::Remove => ('-', RED),
            };
            let (shade, settings) = (if change.cost == Cost::Nothing { DIM } else { YELLOW }, settings(change));
            let colon = if settings.is_empty() { "" } else { ": " };
            out += &format!(
                "  {colour}{sign} {}{colour:#}{colon}{settings}  {shade}[costs {}]{shade:#}\n",
                change.name,
                price(change.cost)
            );
        }
        if hidden > 0 {
            out += &format!("  and {hidden} more; -v shows them all\n");
        }
    }
    out.extend(diff.effects.iter().flatten().map(|one| effects::text(one, verbose)));
    if verbose {
        out += &format!("{BOLD}steps{BOLD:#}\n");
        out.extend(diff.steps.iter().map(|step| format!("  {}\n", tc::command_in_full(step))));
    }
    out + &summary(diff) + "\n"
}

/// A code span, so that no name can make a link, a mention or a table cell.
pub fn code(text: &str) -> String {
    let longest_run = text.split(|c| c != '`').map(str::len).max().unwrap_or(0);
    let (fence, pad) = ("`".repeat(longest_run + 1), if longest_run > 0 { " " } else { "" });
    if text.is_empty() { String::new() } else { format!("{fence}{pad}{}{pad}{fence}", text.replace('|', "\\|")) }
}

pub fn markdown(diff: &Diff, verbose: bool) -> String {
    let files = Vec::from_iter(diff.files.iter().map(|path| code(&printable(path)))).join(", ");
    let title = if files.is_empty() { "**qosctl:**".into() } else { format!("**qosctl:** {files}:") };
    if diff.is_empty() {
        return format!("{title} no difference.\n");
    }
    let mut out = format!("{title} {}\n", summary(diff));
    for (heading, changes, hidden) in groups(diff, verbose) {
        out += &format!("\n#### {}\n\n| | What | Change | Cost |\n|---|---|---|---|\n", code(&heading));
        for change in changes {
            let verb = ["add", "change", "remove"][change.action as usize];
            out += &format!(
                "| {verb} | {} | {} | {} |\n",
                code(&change.name),
                code(&settings(change)),
                price(change.cost)
            );
        }
        if hidden > 0 {
            out += &format!("\nAnd {hidden} more.\n");
        }
    }
    out.extend(diff.effects.iter().flatten().map(|one| effects::markdown(one, verbose)));
    if verbose {
        let lines: String = diff
            .steps
            .iter()
            .map(tc::command_in_full)
            .flat_map(|step| step.lines().map(|line| format!("    {line}\n")).collect::<Vec<_>>())
            .collect();
        out += &format!("\n<details><summary>Kernel steps</summary>\n\n{lines}\n</details>\n");
    }
    out
}

pub fn json(diff: &Diff) -> serde_json::Value {
    let steps: Vec<_> =
        diff.steps.iter().map(|step| json!({ "command": tc::command(step), "cost": step.cost() })).collect();
    let mut json = json!({ "changed": !diff.is_empty(), "cost": diff.cost(), "changes": diff.changes, "steps": steps });
    json["files"] = json!(diff.files);
    json["most_rules"] = diff.most_rules.into();
    if let Some(effects) = &diff.effects {
        json["effects"] = json!(effects);
    }
    json
}
