//! A change to a directory in nft's words, for people and their scripts. qosctl itself uses netlink.

use super::{ELEMENTS_IN_A_COMMAND, tables};
use crate::matching::Family;
use crate::model::{Base, Block, Direction, Directory, DirectoryRule, Handle, names};
use crate::plan::{BlockEdit, DirectoryChange};

pub fn directory_script(name: &str, change: &DirectoryChange) -> String {
    let table = format!("{} {name}", if names::is_bridged_directory(name) { "bridge" } else { "inet" });
    let mut lines = Vec::from_iter(change.deletes.then(|| format!("delete table {table}")));
    lines.extend(change.makes.into_iter().flat_map(|lookup| making(&table, lookup)));
    let is_alike =
        |one: &BlockEdit, next: &BlockEdit| (one.adds, one.block.0.is_ipv4()) == (next.adds, next.block.0.is_ipv4());
    for edits in change.edits.chunk_by(is_alike).flat_map(|edits| edits.chunks(ELEMENTS_IN_A_COMMAND)) {
        let element = |&BlockEdit { block: Block(first, last, class), adds }: &BlockEdit| {
            let key = if first == last { first.to_string() } else { format!("{first}-{last}") };
            if adds { format!("{key} : {}", classid(class)) } else { key }
        };
        let (verb, map) = (if edits[0].adds { "add" } else { "delete" }, Family::of(edits[0].block.0.into()).name());
        lines.push(format!(
            "{verb} element {table} {map} {{ {} }}",
            Vec::from_iter(edits.iter().map(element)).join(", ")
        ));
    }
    lines.join("\n") + "\n"
}

fn making(table: &str, DirectoryRule { direction, asked_by, otherwise }: DirectoryRule) -> Vec<String> {
    let (chain, end) = (Directory::CHAIN, if direction == Direction::Uplink { "saddr" } else { "daddr" });
    let base = tables::spell_base(&Base::filter(chain, Directory::PRIORITY));
    let rule = |class: String| {
        format!("add rule {table} {chain} meta priority {} meta priority set {class}", classid(asked_by))
    };
    let map = |family: Family| {
        let name = family.name();
        let declaration = format!("add map {table} {name} {{ type {name}_addr : classid; flags interval; }}");
        [declaration, rule(format!("{} {end} map @{name}", family.pick("ip", "ip6")))]
    };
    let frame = [format!("add table {table}"), format!("add chain {table} {chain} {{ {base} }}")];
    frame.into_iter().chain(Family::BOTH.into_iter().flat_map(map)).chain([rule(classid(otherwise))]).collect()
}

fn classid(class: Handle) -> String {
    format!("\"{:x}:{:x}\"", class.major, class.minor)
}
