//! What other software has set up, as far as a policy could disturb it.

use std::collections::BTreeSet;
use std::rc::Rc;

use super::{Masked, Survey};

#[derive(Default)]
pub struct Surroundings {
    pub firewall: Rc<Survey>,
    pub mark_rules: Vec<MarkRule>,
    pub ingress_chains: Vec<IngressChain>,
    /// Those whose packets br_netfilter shows to the firewall before they arrive at the bridge itself.
    pub filtering_bridges: BTreeSet<String>,
}

/// A routing rule or an IPsec policy that picks packets by their mark.
pub struct MarkRule {
    pub bits: Masked,
    /// IPsec looks again after NAT, and so after qosctl's rules.
    pub is_ipsec: bool,
    pub description: String,
}

/// An nftables chain on the ingress hook that does anything.
pub struct IngressChain {
    pub description: String,
    /// A name that ends in `*` stands for all that begin so.
    pub devices: Vec<String>,
}

/// The parts that are worth their time to read.
#[derive(Clone, Copy, Default)]
pub struct Concerns {
    pub ingress: bool,
    pub marks: bool,
}
