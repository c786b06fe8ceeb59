//! Other tools' words, and what a policy says in their place: tc's, FireQOS's, sqm-scripts' and qosmate's.

/// Where a key is written, as the reader's messages name it.
type Places = &'static [&'static str];

const POLICY: Places = &["a policy"];
const SECTION: Places = &["`uplink`", "`downlink`"];
const CLASS: Places = &["a class"];
const MATCH: Places = &["a `match` entry"];
const RATED: Places = &["a class", "`per_host`"];
const TOP: Places = &["a policy", "`uplink`", "`downlink`"];
const RULE: Places = &["a class", "a `match` entry"];
const ANYWHERE: Places = &["a policy", "`uplink`", "`downlink`", "a class", "a `match` entry"];

/// The places, the words with spaces between them, and the fix.
const WORDS: &[(Places, &str, &str)] = &[
    (RATED, "max maximum maxrate max_rate limit cap ul", "write the limit as `ceil: 5mbit`"),
    (
        RATED,
        "min minimum minrate min_rate commit guarantee guaranteed cir ls sc",
        "write the guarantee as `rate: 1mbit`",
    ),
    (RATED, "bandwidth speed", "write `rate: 1mbit` for a guarantee, or `ceil: 5mbit` for a limit"),
    (RATED, "weight share", "classes share in proportion to their guarantees: write `rate: 20%`"),
    (CLASS, "rt dmax", "under `scheduler: hfsc`, write `rate` and `latency: 20ms`"),
    (CLASS, "priority", "write `prio: 0` (first) to `prio: 7` (last)"),
    (CLASS, "default", "write `default: NAME` beside `classes`, or leave this class without a `match`"),
    (CLASS, "parent children group", "nest the children in their parent's `classes: [...]`"),
    (CLASS, "classid flowid handle id", "remove it: ids are made from the class's `name`"),
    (CLASS, "filter filters rule rules", "write `match: [{proto: udp, dport: 5060}]`"),
    (CLASS, "src dst host sport dport port proto", "put it in an entry of `match`, as in `match: [{dport: 443}]`"),
    (CLASS, "dscp", "write `match: [{dscp: ef}]` to test it, or `set_dscp: ef` to write it"),
    (CLASS, "download downrate input ingress", "write `down: {ceil: 30mbit}`, under a `downlink` with `mirror: true`"),
    (CLASS, "wash", "write `wash: true` under `uplink` or `downlink`, or `set_dscp: 0` here"),
    (CLASS, "upload uprate output egress", "write `rate` and `ceil` on the class itself"),
    (&["`uplink`", "`downlink`", "a class"], "queue leaf aqm", "write `qdisc: fq_codel`"),
    (SECTION, "bandwidth speed max ceil limit", "write the link's rate as `rate: 20mbit`"),
    (SECTION, "min minrate", "give each class its own `rate`"),
    (POLICY, "iface ifname dev wan interfaces", "write `interface: wan0`, or a list of names"),
    (SECTION, "interface iface ifname dev device", "write `interface: wan0` at the top level"),
    (POLICY, "upload uprate up egress output", "write `uplink: {rate: 20mbit}`"),
    (POLICY, "download downrate down ingress input", "write `downlink: {rate: 100mbit}`"),
    (POLICY, "rate bandwidth classes qdisc scheduler", "put it under `uplink` or `downlink`"),
    (TOP, "script root_qdisc", "write `scheduler: cake` or `scheduler: htb` under `uplink` and `downlink`"),
    (
        TOP,
        "overhead mpu tcmpu stab",
        "write `link: {overhead: 18, mpu: 64}` at the top level, or a preset: `link: docsis`",
    ),
    (TOP, "linklayer linktype atm adsl ptm", "write `link: {framing: atm, overhead: 40}` at the top level"),
    (&["`link`"], "linklayer type", "write `framing: atm`, `ptm` or `none`"),
    (TOP, "squash_dscp squash_ingress washdscpup washdscpdown", "write `wash: true` under `uplink` or `downlink`"),
    (POLICY, "include vars variables", "a policy has none: use YAML anchors under an `x-` key, or a template tool"),
    (
        ANYWHERE,
        "domain domains hostname fqdn",
        "write `sets: {video: {domains: [video.example]}}` at the top level, and match `dst: video`",
    ),
    (
        ANYWHERE,
        "ipset ipsets nftset match_set set",
        "write `sets: {video: {external: true}}` at the top level, and match `dst: video`",
    ),
    (MATCH, "iface interface dev iif iifname in_interface", "write `from: lan0`; on a downlink, `to: lan0`"),
    (MATCH, "oif oifname out_interface", "on a downlink, write `to: lan0`"),
    (RULE, "source saddr src_ip srcip", "in a `match` entry, write `src: 10.0.0.3`"),
    (RULE, "destination dest daddr dest_ip dst_ip dstip", "in a `match` entry, write `dst: 10.0.0.3`"),
    (RULE, "ip ips address net hosts", "in a `match` entry, write `host: 10.0.0.3` for either end, or `src` or `dst`"),
    (RULE, "src_port source_port sports", "in a `match` entry, write `sport: [80, 443]`"),
    (RULE, "dest_port dst_port destination_port dports", "in a `match` entry, write `dport: [80, 443]`"),
    (RULE, "protocol l4proto", "in a `match` entry, write `proto: udp`"),
    (MATCH, "udp icmp gre", "name the protocol, as in `proto: udp`"),
    (MATCH, "syn ack acks tcp_flags", "write `tcp: syn` or `tcp: ack`"),
    (MATCH, "tos dsfield", "write the upper six bits, as in `dscp: ef`"),
    (MATCH, "srcmac src_mac smac mac_source", "write `mac: \"02:00:00:00:0c:01\"`"),
    (MATCH, "uid uid_owner owner skuid", "write `user: backup`"),
    (MATCH, "connbytes", "write `conn_bytes: 10mb`"),
    (RULE, "fwmark fw", "write `mark: 0x10` on a class with no `match`, to take what your firewall marked"),
    (MATCH, "class flowid classid", "put the entry in that class's `match`"),
];

pub const NEGATION_FIX: &str = "to negate a key, put it inside `not`, as in `not: {dst: 10.0.0.0/8}`";
pub const TEMPLATE_FIX: &str = "a policy has no variables: write the value, such as `rate: 20mbit`, or fill in the template before qosctl reads it";

/// What to write for a key that `place` does not have.
pub fn our_word(key: &str, place: &str) -> Option<&'static str> {
    let key = key.to_ascii_lowercase().replace('-', "_");
    let found =
        WORDS.iter().find(|(places, words, _)| places.contains(&place) && words.split(' ').any(|word| word == key));
    found.map(|(.., fix)| *fix)
}

/// Whether Jinja, a shell or ERB was meant to fill it in.
pub fn is_template(text: &str) -> bool {
    text.starts_with('$') || ["{{", "{%", "${", "<%"].iter().any(|opening| text.contains(opening))
}
