//! Diff, change and rollback, on a model of the kernel.

#[path = "../common/mod.rs"]
mod common;

mod diff;
mod engine;
mod gateway;
mod generator;
mod model;
mod properties;
mod state_files;
