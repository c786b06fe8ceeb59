//! Counters by class name.

use std::collections::HashMap;

use serde::Serialize;

use super::compiled::heading;
use super::{DIM, branches};
use crate::model::{Direction, Handle, Label, Tree};
use crate::netlink::{Counters, DeviceCounters};
use crate::units;

pub struct TreeStatus<'a> {
    pub tree: &'a Tree,
    /// One for each of the tree's classes; `None` where the kernel lacks it.
    pub counters: Vec<Option<Counters>>,
}

impl<'a> TreeStatus<'a> {
    pub fn new(tree: &'a Tree, device: &DeviceCounters) -> Self {
        // A class does not count what its queue drops later on, and an inner class holds nothing.
        let own = |label: &Label| match label.minor {
            0 => device.qdiscs.get(&Handle::ROOT).copied(),
            _ => device.classes.get(&tree.classid(label)).map(|class| {
                device
                    .qdiscs
                    .get(&tree.classid(label))
                    .map_or(*class, |queue| Counters { drops: queue.drops.max(class.drops), ..*class })
            }),
        };
        let mut counters: Vec<Option<Counters>> = tree.classes.iter().map(own).collect();
        let places: HashMap<&String, usize> = tree.classes.iter().map(|label| &label.name).zip(0..).collect();
        for (index, label) in tree.classes.iter().enumerate().rev() {
            let (child, parent) = (counters[index], label.parent.as_ref().and_then(|parent| places.get(parent)));
            if let (Some(child), Some(parent)) = (child, parent.and_then(|parent| counters[*parent].as_mut())) {
                parent.drops += child.drops;
                parent.backlog_bytes += child.backlog_bytes;
                parent.backlog_packets += child.backlog_packets;
            }
        }
        Self { tree, counters }
    }
}

pub fn text(trees: &[TreeStatus]) -> String {
    let mut out = String::new();
    for TreeStatus { tree, counters } in trees {
        let names: Vec<String> =
            tree.classes.iter().zip(branches(&tree.classes)).map(|(label, (branch, _))| branch + &label.name).collect();
        let width = names.iter().map(|name| name.chars().count()).max().unwrap_or(0).max(5);
        out += &format!(
            "{}\n{DIM}{:width$} {:>11} {:>11} {:>10} {:>10} {:>8}{DIM:#}\n",
            heading(tree),
            "class",
            "rate",
            "ceil",
            "sent",
            "packets",
            "drops"
        );
        for ((label, name), counters) in tree.classes.iter().zip(names).zip(counters) {
            let counted = counters.map_or("  missing".into(), |counters| {
                format!("{:>10} {:>10} {:>8}", units::size(counters.bytes), counters.packets, counters.drops)
            });
            out +=
                &format!("{name:width$} {:>11} {:>11} {counted}\n", units::rate(label.rate), units::rate(label.ceil));
        }
    }
    out
}

#[derive(Serialize)]
struct Row<'a> {
    interface: &'a str,
    direction: Direction,
    name: &'a str,
    parent: Option<&'a str>,
    device: &'a str,
    classid: String,
    bytes: u64,
    packets: u64,
    drops: u64,
}

pub fn json(trees: &[TreeStatus]) -> String {
    let rows = trees.iter().flat_map(|TreeStatus { tree, counters }| {
        tree.classes.iter().zip(counters).filter_map(|(label, counters)| {
            let Counters { bytes, packets, drops, .. } = (*counters)?;
            let (name, parent, classid) =
                (label.name.as_str(), label.parent.as_deref(), tree.classid(label).to_string());
            Some(Row {
                interface: &tree.interface,
                direction: tree.direction,
                name,
                parent,
                device: &tree.device,
                classid,
                bytes,
                packets,
                drops,
            })
        })
    });
    super::json(&serde_json::json!({ "classes": rows.collect::<Vec<_>>() }))
}
