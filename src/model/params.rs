//! Each kind's parameters under tc's names: one table behind parsing, comparing and printing.

use super::Kind;
use crate::units;

#[derive(Debug, PartialEq)]
pub struct Param {
    pub name: &'static str,
    pub unit: Unit,
    /// The kernel's default, or zero where the compiler derives the value.
    pub default: u64,
    pub least: u64,
    pub most: u64,
    pub role: Role,
    /// The default means "off", and tc has no spelling for it.
    pub off_by_default: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    /// Changes in place.
    Live,
    /// Changes only with a new qdisc.
    Fixed,
    /// Goes into other values; the kernel does not keep it.
    Input,
    /// Worked out from inputs; no policy key.
    Derived,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unit {
    Count,
    PowerOfTwo,
    Bytes,
    /// Bytes per second.
    Rate,
    /// Microseconds, as are the next three.
    Time,
    /// Kept in steps of 1024 ns.
    CodelTime,
    /// Kept in steps of 64 ns, so exact only for multiples of 8 us.
    PieTime,
    Jiffies,
    Seconds,
    Switch,
    /// An index into the words.
    Choice(&'static [&'static str]),
    /// In 2^-32ths.
    Probability,
    Mask,
    /// A byte above a byte that masks it.
    ValueAndMask,
    /// Two's complement.
    Signed,
}

impl Unit {
    /// The nearest value that the kernel can hold, so that it reads back the same.
    pub fn representable(self, value: u64, jiffy_nanos: u64) -> u64 {
        match self {
            Self::CodelTime => (value * 1000 / 1024 * 1024).div_ceil(1000),
            Self::PieTime => value.next_multiple_of(8),
            Self::Jiffies => (value.saturating_sub(1) * 1000).next_multiple_of(jiffy_nanos) / 1000,
            _ => value,
        }
    }

    /// For people.
    pub fn show(self, value: u64) -> String {
        match self {
            Self::Bytes => units::size(value),
            Self::Rate => units::rate(value * 8),
            Self::Time | Self::CodelTime | Self::PieTime | Self::Jiffies => units::time(value),
            Self::Seconds => format!("{value} s"),
            _ => self.literal(value),
        }
    }

    /// For policies and tc.
    pub fn literal(self, value: u64) -> String {
        match self {
            Self::Count | Self::PowerOfTwo | Self::Bytes | Self::Seconds => value.to_string(),
            Self::Rate => units::rate_literal(value * 8),
            Self::Time | Self::CodelTime | Self::PieTime | Self::Jiffies => units::time_literal(value),
            Self::Switch => if value == 0 { "off" } else { "on" }.into(),
            Self::Choice(words) => words.get(value as usize).map_or(value.to_string(), |word| word.to_string()),
            Self::Probability => ((value as f64 / 2f64.powi(32) * 1e8).round() / 1e8).to_string(),
            Self::Mask => format!("{value:#x}"),
            Self::ValueAndMask => format!("{:#x}/{:#x}", value >> 8, value & 0xff),
            Self::Signed => (value as i32).to_string(),
        }
    }
}

impl Param {
    pub fn is_off(&self, value: u64) -> bool {
        self.off_by_default && value == self.default
    }

    pub fn show(&self, value: u64) -> String {
        if self.is_off(value) { "off".into() } else { self.unit.show(value) }
    }

    const fn within(self, least: u64, most: u64) -> Self {
        Self { least, most, ..self }
    }

    const fn role(self, role: Role) -> Self {
        Self { role, ..self }
    }

    const fn off(self) -> Self {
        Self { off_by_default: true, ..self }
    }
}

const U32: u64 = u32::MAX as u64;
const FASTEST: u64 = u64::MAX / 8;
const I32: u64 = i32::MAX as u64;
/// CoDel's times are 32 bits of nanoseconds on their way into the kernel.
const LONGEST_TARGET: u64 = 4_000_000;

const fn param(name: &'static str, unit: Unit, default: u64) -> Param {
    Param { name, unit, default, least: 1, most: I32, role: Role::Live, off_by_default: false }
}

const fn switch(name: &'static str, default: u64) -> Param {
    param(name, Unit::Switch, default).within(0, 1)
}

const fn choice(name: &'static str, words: &'static [&'static str], default: u64) -> Param {
    param(name, Unit::Choice(words), default).within(0, U32)
}

const fn derived(name: &'static str) -> Param {
    param(name, Unit::Count, 0).role(Role::Derived)
}

use Role::{Fixed, Input};
use Unit::{Bytes, CodelTime, Count, Jiffies, PieTime, PowerOfTwo, Rate, Time};

const CODEL_TARGET: Param = param("target", CodelTime, 5_000).within(2, LONGEST_TARGET);
const CODEL_INTERVAL: Param = param("interval", CodelTime, 100_000).within(2, LONGEST_TARGET);
/// The default is the time that the kernel turns into its "disabled" value.
const CODEL_CE_THRESHOLD: Param = param("ce_threshold", CodelTime, 2_199_023_255).within(0, LONGEST_TARGET).off();
const MEMORY_LIMIT: Param = param("memory_limit", Bytes, 32 << 20);
const FLOWS: Param = param("flows", Count, 1024).within(1, 65_535).role(Fixed);
const FLOW_QUANTUM: Param = param("quantum", Bytes, 0).within(256, 1 << 20);
const PIE_TARGET: Param = param("target", PieTime, 15_000).within(8, LONGEST_TARGET);
const PIE_TUPDATE: Param = param("tupdate", Jiffies, 15_000).within(1_000, LONGEST_TARGET);
const PIE_ALPHA: Param = param("alpha", Count, 2).within(1, 32);
const PIE_BETA: Param = param("beta", Count, 20).within(1, 32);
const RED_AVPKT: Param = param("avpkt", Bytes, 1000).within(1, 65_535).role(Input);
const RED_BURST: Param = param("burst", Count, 0).role(Input);
const RED_BANDWIDTH: Param = param("bandwidth", Rate, 0).within(1, U32).role(Input);
const RED_PROBABILITY: Param = param("probability", Unit::Probability, 85_899_345).within(1, U32);

const PFIFO: &[Param] = &[param("limit", Count, 0)];
const BFIFO: &[Param] = &[param("limit", Bytes, 0)];
const SFQ: &[Param] = &[
    param("limit", Count, 127).within(2, 127 * 65_408),
    param("quantum", Bytes, 0).within(1, 200_000),
    param("perturb", Unit::Seconds, 0).within(0, 1_000_000).off(),
    param("divisor", PowerOfTwo, 1024).within(1, 65_536),
    param("flows", Count, 128).within(1, 65_408),
    param("depth", Count, 127).within(1, 127),
    switch("headdrop", 0),
    param("redflowlimit", Bytes, 0).role(Input).off(),
    param("min", Bytes, 0).off(),
    param("max", Bytes, 0).off(),
    Param { default: 0, ..RED_AVPKT }.off(),
    RED_BURST.off(),
    Param { default: 0, ..RED_PROBABILITY }.off(),
    switch("ecn", 0),
    switch("harddrop", 0),
    derived("ewma"),
    derived("Plog"),
];
const CODEL: &[Param] =
    &[param("limit", Count, 1000), CODEL_TARGET, CODEL_INTERVAL, switch("ecn", 0), CODEL_CE_THRESHOLD];
const FQ_CODEL: &[Param] = &[
    param("limit", Count, 10_240),
    CODEL_TARGET,
    CODEL_INTERVAL,
    FLOW_QUANTUM,
    FLOWS.within(1, 65_536),
    MEMORY_LIMIT,
    switch("ecn", 1),
    param("drop_batch", Count, 64),
    CODEL_CE_THRESHOLD,
    param("ce_threshold_selector", Unit::ValueAndMask, 0).within(0, 0xffff).off(),
];
const RED: &[Param] = &[
    param("limit", Bytes, 0),
    param("min", Bytes, 0),
    param("max", Bytes, 0),
    RED_AVPKT,
    RED_BURST,
    RED_PROBABILITY,
    RED_BANDWIDTH,
    switch("ecn", 0),
    switch("harddrop", 0),
    switch("nodrop", 0),
    switch("adaptive", 0),
    derived("ewma"),
    derived("Plog"),
    derived("Scell_log"),
];
const CHOKE: &[Param] = &[
    param("limit", Count, 0).within(2, 131_071),
    param("min", Count, 0),
    param("max", Count, 0),
    RED_AVPKT,
    RED_BURST,
    RED_PROBABILITY,
    RED_BANDWIDTH,
    switch("ecn", 0),
    derived("ewma"),
    derived("Plog"),
    derived("Scell_log"),
];
const TBF: &[Param] = &[
    param("rate", Rate, 0).within(1, FASTEST),
    param("burst", Bytes, 0),
    param("limit", Bytes, 0),
    param("latency", Time, 0).role(Input).off(),
    param("peakrate", Rate, 0).within(1, FASTEST).off(),
    param("mtu", Bytes, 0).off(),
    param("overhead", Bytes, 0).within(0, 1024).off(),
    param("mpu", Bytes, 0).within(0, 1024).off(),
    choice("linklayer", &["ethernet", "atm"], 0).off(),
];
const CAKE: &[Param] = &[
    param("bandwidth", Rate, 0).within(1, FASTEST).off(),
    choice("diffserv", &["diffserv3", "diffserv4", "diffserv8", "besteffort", "precedence"], 0),
    choice(
        "isolation",
        &["flowblind", "srchost", "dsthost", "hosts", "flows", "dual-srchost", "dual-dsthost", "triple-isolate"],
        7,
    ),
    switch("nat", 0),
    switch("wash", 0),
    switch("ingress", 0),
    switch("autorate-ingress", 0),
    choice("ack-filter", &["no-ack-filter", "ack-filter", "ack-filter-aggressive"], 0),
    switch("split-gso", 1),
    param("rtt", Time, 100_000).within(20, 3_600_000_000),
    derived("target"),
    param("memlimit", Bytes, 0).off(),
    param("fwmark", Unit::Mask, 0).within(0, U32).off(),
    choice("framing", &["noatm", "atm", "ptm"], 0),
    switch("raw", 1),
    param("overhead", Unit::Signed, 0).within(0, U32),
    param("mpu", Bytes, 0).within(0, 256).off(),
];
const FQ: &[Param] = &[
    param("limit", Count, 10_000),
    param("flow_limit", Count, 100),
    FLOW_QUANTUM,
    param("initial_quantum", Bytes, 0),
    param("maxrate", Rate, U32).within(1, U32 - 1).off(),
    param("buckets", PowerOfTwo, 1024).within(2, 1 << 18),
    switch("pacing", 1),
    param("refill_delay", Jiffies, 40_000),
    param("low_rate_threshold", Rate, 68_750).within(0, U32),
    param("orphan_mask", Count, 1023).within(0, U32),
    param("timer_slack", Time, 10).within(0, LONGEST_TARGET),
    param("ce_threshold", Time, U32).off(),
    param("horizon", Time, 10_000_000),
    choice("beyond_horizon", &["horizon_cap", "horizon_drop"], 1),
];
const PIE: &[Param] = &[
    param("limit", Count, 1000),
    PIE_TARGET,
    PIE_TUPDATE,
    PIE_ALPHA,
    PIE_BETA,
    switch("ecn", 0),
    switch("bytemode", 0),
    switch("dq_rate_estimator", 0),
];
const FQ_PIE: &[Param] = &[
    param("limit", Count, 10_240),
    FLOWS,
    PIE_TARGET,
    PIE_TUPDATE,
    PIE_ALPHA,
    PIE_BETA,
    FLOW_QUANTUM,
    MEMORY_LIMIT,
    param("ecn_prob", Count, 10).within(1, 99),
    switch("ecn", 0),
    switch("bytemode", 0),
    switch("dq_rate_estimator", 0),
];
const HTB: &[Param] = &[
    param("default", Unit::Mask, 0).role(Fixed),
    param("r2q", Count, 10).role(Fixed),
    // It follows the device's txqueuelen at creation, so it is kept but never compared.
    param("direct_qlen", Count, U32).role(Input).off(),
];
const HFSC: &[Param] = &[param("default", Unit::Mask, 0)];

pub(super) fn of(kind: Kind) -> &'static [Param] {
    match kind {
        Kind::Pfifo => PFIFO,
        Kind::Bfifo => BFIFO,
        Kind::Sfq => SFQ,
        Kind::Codel => CODEL,
        Kind::FqCodel => FQ_CODEL,
        Kind::Red => RED,
        Kind::Choke => CHOKE,
        Kind::Tbf => TBF,
        Kind::Cake => CAKE,
        Kind::Fq => FQ,
        Kind::Pie => PIE,
        Kind::FqPie => FQ_PIE,
        Kind::Htb => HTB,
        Kind::Hfsc => HFSC,
        Kind::PfifoFast | Kind::Qfq | Kind::Other => &[],
    }
}
