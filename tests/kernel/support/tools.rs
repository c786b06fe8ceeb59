//! iperf3 and ping, as judges that share no code with the tests.

use super::{Background, Namespace};
use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use std::io::{BufRead, BufReader};
use std::net::{IpAddr, SocketAddr};

/// A running iperf3 client and its server.
pub struct Iperf {
    client: Background,
    _server: Background,
}

impl Iperf {
    /// `options` are the client's, such as `--time 5 --omit 1 --parallel 4 --reverse`.
    pub fn start(client: &Namespace, server: &Namespace, to: impl Into<SocketAddr>, options: &str) -> Self {
        let to = to.into();
        let (address, port) = (to.ip(), to.port());
        let serve = format!("iperf3 --server --one-off --forceflush -i 0 -B {address} -p {port}");
        let mut server = server.spawn(&serve);
        let mut lines = BufReader::new(server.child.stdout.as_mut().unwrap()).lines();
        let listening = lines.any(|line| line.unwrap().contains("Server listening"));
        assert!(listening, "{:?}", server.finish());
        let connect = format!("iperf3 --json --connect-timeout 20000 -c {address} -p {port}");
        Self { client: client.spawn(&format!("{connect} {options}")), _server: server }
    }

    pub fn report(self) -> serde_json::Value {
        let report = self.client.finish().json();
        assert!(report["error"].is_null(), "iperf3: {}", report["error"]);
        report
    }

    /// The bits of payload a second that the receiver got.
    pub fn goodput(self) -> f64 {
        let report = self.report();
        let received = &report["end"]["sum_received"]["bits_per_second"];
        received.as_f64().unwrap()
    }
}

pub struct Ping {
    process: Background,
    count: Option<usize>,
}

impl Ping {
    pub fn start(host: &Namespace, to: IpAddr, count: usize, interval: f64) -> Self {
        let process = host.spawn(&format!("ping -n -W 2 -c {count} -i {interval} {to}"));
        Self { process, count: Some(count) }
    }

    /// For `stop`. It ends after 10,000 pings, whose lines fit in the enlarged pipe.
    pub fn until_stopped(host: &Namespace, to: IpAddr, interval: f64) -> Self {
        let ping = Self::start(host, to, 10_000, interval);
        fcntl(ping.process.child.stdout.as_ref().unwrap(), FcntlArg::F_SETPIPE_SZ(1 << 20)).unwrap();
        ping
    }

    /// A ping that is still under way does not count as lost.
    pub fn stop(mut self) -> RoundTrips {
        kill(Pid::from_raw(self.process.child.id() as i32), Signal::SIGINT).unwrap();
        self.count = None;
        self.finish()
    }

    pub fn finish(self) -> RoundTrips {
        let outcome = self.process.finish();
        assert!(outcome.code <= 1, "{outcome:?}");
        let times = outcome.stdout.split_whitespace();
        let times = times.filter_map(|word| word.strip_prefix("time=")?.parse().ok());
        let mut milliseconds: Vec<f64> = times.collect();
        milliseconds.sort_by(f64::total_cmp);
        let answered =
            outcome.stdout.split_whitespace().filter_map(|word| word.strip_prefix("icmp_seq=")?.parse().ok());
        let sent = self.count.or(answered.max()).unwrap_or(0);
        RoundTrips { lost: sent - milliseconds.len(), milliseconds }
    }
}

#[derive(Debug)]
pub struct RoundTrips {
    /// In rising order.
    pub milliseconds: Vec<f64>,
    pub lost: usize,
}

impl RoundTrips {
    /// By nearest rank, among the pings that were answered.
    pub fn percentile(&self, percent: usize) -> f64 {
        assert!(!self.milliseconds.is_empty(), "no ping was answered");
        let rank = (self.milliseconds.len() * percent).div_ceil(100);
        self.milliseconds[rank.max(1) - 1]
    }
}
