//! `nft list table` to a ruleset, and a change to one atomic batch.

use super::program;
use crate::error::Result;
use crate::model::{Hook, Ruleset, Set};
use crate::netlink;
use crate::plan::RulesetChange;

const TABLE: &str = "qosctl";

pub fn read() -> Result<Ruleset> {
    if !netlink::has_nft_table(TABLE) {
        return Ok(Ruleset::default());
    }
    program::run("nft", &["--numeric", "--stateless", "list", "table", "inet", TABLE], "")
        .map(|listing| parse(&listing))
}

fn parse(listing: &str) -> Ruleset {
    let mut ruleset = Ruleset::default();
    let mut is_dormant = false;
    let mut lines = listing.lines();
    while let Some(line) = lines.next() {
        is_dormant |= line.trim() == "flags dormant";
        let Some((kind, name)) = line.strip_prefix('\t').and_then(|line| line.strip_suffix(" {")?.split_once(' '))
        else {
            continue;
        };
        let mut body: Vec<String> = Vec::new();
        // A long set goes on over lines that end in a comma.
        for line in lines.by_ref().take_while(|line| *line != "\t}").map(str::trim) {
            match body.last_mut().filter(|last| last.ends_with(',')) {
                Some(last) => last.extend([" ", line]),
                None => body.push(line.into()),
            }
        }
        match kind {
            "chain" => {
                let declarations = body.extract_if(.., |line| line.starts_with("type "));
                ruleset.hooks.extend(declarations.map(|rule| Hook { chain: name.into(), rule, position: None }));
                ruleset.chains.insert(name.into(), body);
            }
            "set" | "map" => drop(ruleset.sets.insert(name.into(), parse_set(&body))),
            _ => {}
        }
    }
    // A dormant table is hooked nowhere; declaring it again wakes it.
    if is_dormant {
        ruleset.hooks.clear();
    }
    ruleset
}

fn parse_set(body: &[String]) -> Set {
    let elements = body.iter().find_map(|line| line.strip_prefix("elements = { ")?.strip_suffix(" }"));
    let element = |text: &str| {
        let (key, value) = text.split_once(" : ").unwrap_or((text, ""));
        (key.parse::<std::net::IpAddr>().map_or(key.into(), |address| address.to_string()), value.into())
    };
    Set {
        declaration: body.first().cloned().unwrap_or_default(),
        elements: elements.into_iter().flat_map(|list| list.split(", ")).map(element).collect(),
    }
}

pub fn script(change: &RulesetChange) -> String {
    if change.empties {
        return format!("delete table inet {TABLE}\n");
    }
    let mut lines = vec![format!("add table inet {TABLE}")];
    let mut command = |verb: &str, rest: String| lines.push(format!("{verb} inet {TABLE} {rest}"));
    let rehooked =
        || change.removed_hooks.iter().map(|hook| &hook.chain).filter(|name| change.chains.contains_key(*name));
    for name in rehooked() {
        command("flush chain", name.clone());
        command("delete chain", name.clone());
    }
    for name in change.chains.keys() {
        let hook = change.hooks.iter().find(|hook| hook.chain == *name);
        command("add chain", hook.map_or(name.clone(), |hook| format!("{name} {{ {} }}", hook.rule)));
    }
    change.chains.keys().chain(&change.removed_chains).for_each(|name| command("flush chain", name.clone()));

    for (name, keys) in &change.removed_elements {
        command("delete element", format!("{name} {{ {} }}", keys.join(", ")));
    }
    for (name, set) in &change.sets {
        if change.new_sets.contains(name) {
            command(
                if set.declaration.contains(" : ") { "add map" } else { "add set" },
                format!("{name} {{ {}; }}", set.declaration),
            );
        }
        let elements: Vec<String> = set
            .elements
            .iter()
            .map(|(key, value)| if value.is_empty() { key.clone() } else { format!("{key} : {value}") })
            .collect();
        if !elements.is_empty() {
            command("add element", format!("{name} {{ {} }}", elements.join(", ")));
        }
    }
    for (name, rules) in &change.chains {
        rules.iter().for_each(|rule| command("add rule", format!("{name} {rule}")));
    }
    change.removed_sets.iter().for_each(|name| command("delete set", name.clone()));
    change.removed_chains.iter().for_each(|name| command("delete chain", name.clone()));
    lines.join("\n") + "\n"
}
