//! The inside of qosctl. Its interface is the command line, not this crate.
