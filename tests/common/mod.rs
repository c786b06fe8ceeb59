//! What plain tests and kernel tests share.

// Each test crate uses only some of it.
#![allow(dead_code, unused_imports)]

pub mod random;

/// Prints the case that was being tried, if it is dropped by a failing check.
pub struct Witness(pub String);

impl Drop for Witness {
    fn drop(&mut self) {
        if std::thread::panicking() {
            println!("{}", self.0);
        }
    }
}
