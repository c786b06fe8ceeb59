//! Token buckets' sizes.

use super::Context;
use crate::diagnostic::{Code, Diagnostics};
use crate::policy::{At, Burst};
use crate::units;

const DEFAULT_MICROS: u64 = 1_000;
/// A shaper that wakes later than its burst lasts loses rate for good.
const SHORTEST_MICROS: u64 = 250;
const LONGEST_MICROS: u64 = 100_000;
/// HTB forgets tokens older than a minute.
const IMPOSSIBLE_MICROS: u64 = 60_000_000;

/// The bytes of a bucket that fills at `rate` bit/s. `key` is the policy's name for it.
pub fn bytes(own: Option<At<Burst>>, rate: u64, key: &str, context: &Context, problems: &mut Diagnostics) -> u64 {
    let frame = context.wire.frame();
    let Some(given) = own.or(context.section.burst) else { return units::bytes_in(DEFAULT_MICROS, rate).max(frame) };
    let bytes = match given.value {
        Burst::Time(micros) => units::bytes_in(micros, rate).max(frame),
        Burst::Bytes(bytes) => bytes,
    };
    // A section's burst meets every class, and is judged at the link's rate alone.
    if rate > 0 && (own.is_some() || rate == context.section.rate) {
        check(At { value: bytes, span: given.span }, rate, if own.is_some() { key } else { "burst" }, frame, problems);
    }
    bytes
}

fn check(burst: At<u64>, rate: u64, key: &str, frame: u64, problems: &mut Diagnostics) {
    let micros = units::time_to_send(burst.value, rate);
    let fact =
        format!("a {key} of {} lasts {} at {}", units::size(burst.value), units::time(micros), units::rate(rate));
    let fix = format!(
        "remove `{key}` for the default, which is {} here",
        units::size(units::bytes_in(DEFAULT_MICROS, rate).max(frame))
    );
    if burst.value < frame {
        problems.warn(
            Code::BurstSmall,
            burst.span,
            format!("a {key} of {} is less than one frame of {frame} B", units::size(burst.value)),
            fix,
        );
    } else if micros < SHORTEST_MICROS {
        problems.warn(Code::BurstSmall, burst.span, format!("{fact}, too little to reach that rate"), fix);
    } else if micros > IMPOSSIBLE_MICROS && burst.value > frame {
        problems.error(Code::BurstLong, burst.span, format!("{fact}, and the kernel holds at most a minute"), fix);
    } else if micros > LONGEST_MICROS && burst.value > 2 * frame {
        problems.warn(Code::BurstLong, burst.span, format!("{fact}, so short transfers escape that rate"), fix);
    }
}
