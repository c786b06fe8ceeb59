fn main() -> std::process::ExitCode {
    qosctl::system::tune_memory();
    qosctl::cli::main()
}
