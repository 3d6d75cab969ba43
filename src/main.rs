fn main() -> std::process::ExitCode {
    binrelay::main()
}
