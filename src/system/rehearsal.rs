//! Tries what the kernel cannot be asked about, in a namespace that no packet enters.

use crate::error::Error;
use crate::firewall;
use crate::netlink::{self, Socket};
use crate::plan::Step;

pub struct Rehearsal {
    pub lacks_ifb: bool,
    /// Of the first firewall step that failed.
    pub refusal: Option<Error>,
}

/// `None` where no namespace can be made.
pub fn run(try_ifb: bool, steps: &[Step]) -> Option<Rehearsal> {
    netlink::in_scratch_namespace(|| Rehearsal {
        lacks_ifb: try_ifb && Socket::open().and_then(|mut socket| socket.add_ifb("qos-probe")).is_err(),
        refusal: steps.iter().find_map(|step| match step {
            Step::Firewall { table, change } => firewall::load(*table, change).err(),
            _ => None,
        }),
    })
}
