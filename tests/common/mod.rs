//! What plain tests and kernel tests share.

// Each test crate uses only some of it.
#![allow(dead_code, unused_imports)]

pub mod random;
