//! What the kernel is doing now: counters by class name, and drift. It takes no lock, and changes
//! nothing.

mod drift;
mod unrecorded;
mod usage;

use std::time::Instant;

pub use drift::{Drift, drift};
pub use usage::Usage;

use crate::error::{During, Result};
use crate::journal::Deployment;
use crate::model::{Tree, names};
use crate::netlink::Queues;
use crate::system::System;

/// One direction of one interface, at one moment.
pub struct Reading {
    pub tree: Tree,
    /// Otherwise the tree was read from the kernel, and its classes go by their ids.
    pub is_recorded: bool,
    /// The classes under the link, together; `None` where the kernel has none of them.
    pub link: Option<Usage>,
    /// One for each of the tree's classes; `None` where the kernel lacks it.
    pub classes: Vec<Option<Usage>>,
    /// Packets that went past every class, and so past the shaper.
    pub unshaped_packets: u64,
    taken: Instant,
}

/// The trees of `deployments`, and any other of qosctl's that the kernel has.
pub fn read(deployments: &[Deployment], only: Option<&str>) -> Result<Vec<Reading>> {
    let mut system = System::open()?;
    let mut queues = system.socket.queue_counters(&system.links).during(|| "read the qdiscs".into())?;
    let recorded: Vec<&Tree> = deployments.iter().flat_map(|deployment| &deployment.trees).collect();
    let others = unrecorded::trees(&mut system, &queues, &recorded)?;
    let trees = recorded.into_iter().map(|tree| (tree, true)).chain(others.iter().map(|tree| (tree, false)));

    let mut readings = Vec::new();
    for (tree, is_recorded) in trees.filter(|(tree, _)| only.is_none_or(|only| serves(tree, only))) {
        let index = system.link(&tree.device).ok().map(|link| link.index);
        let ours = index.and_then(|index| Some((index, queues.remove(&index)?)));
        let (classes, queues) = match ours.filter(|(_, queues)| names::is_handle_of(&tree.device, queues.root)) {
            Some((index, queues)) => (
                system.socket.class_counters(index).during(|| format!("read the classes of `{}`", tree.device))?,
                queues,
            ),
            None => (Default::default(), Queues::default()),
        };
        let mut reading = Reading {
            tree: tree.clone(),
            is_recorded,
            link: None,
            classes: usage::of_classes(tree, &classes, &queues),
            unshaped_packets: queues.direct_packets,
            taken: Instant::now(),
        };
        // With no shaper, a class's rate only stands in for tuning its queue.
        if tree.rate == 0 {
            reading
                .tree
                .classes
                .iter_mut()
                .filter(|label| label.minor == 0)
                .for_each(|label| (label.rate, label.ceil) = (0, 0));
        }
        reading.derive();
        readings.push(reading);
    }
    Ok(readings)
}

/// Whether the tree carries the traffic of `interface`, alone or in a shared budget.
pub fn serves(tree: &Tree, interface: &str) -> bool {
    tree.interface == interface || tree.interface.split(',').any(|name| name == interface)
}

/// Gives each class its rate since the `earlier` readings.
pub fn measure_rates(readings: &mut [Reading], earlier: &[Reading]) {
    for reading in readings {
        if let Some(earlier) = earlier.iter().find(|earlier| earlier.tree.device == reading.tree.device) {
            reading.measure_rates(earlier);
        }
    }
}

impl Reading {
    pub fn missing_classes(&self) -> usize {
        self.classes.iter().filter(|usage| usage.is_none()).count()
    }
}
