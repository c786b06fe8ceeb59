//! rtnetlink: the socket, dumps, requests, and a codec for each kind. Netlink crates stay in here.

mod action;
mod attributes;
mod class;
mod conntrack;
#[cfg(test)]
mod damage;
mod directory;
mod dump;
mod ematch;
mod filter;
mod ingress;
mod link;
mod members;
mod notices;
mod options;
mod paths;
mod probe;
mod request;
mod routing;
mod socket;
mod stab;
mod stats;
mod steering;
mod tree;
mod unkept;

pub use conntrack::{Connection, Endpoint, Volume, each_connection};
pub use directory::Directories;
pub use ingress::{Fate, IngressFilter};
pub use link::Link;
pub use members::{ipset_members, nft_members};
pub use notices::{Notice, Notices};
pub use paths::{Sender, Way, route_edges};
pub use probe::{
    has_nft_table, in_scratch_namespace, ipset_names, is_privileged, lacks_nftables, nft_chain_names, nft_generation,
    nft_ingress_chains,
};
pub use routing::ipsec_mark_rules;
pub use socket::{Failure, Socket};
pub use stats::{Counters, Queues};
