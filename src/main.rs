fn main() -> std::process::ExitCode {
    readylatch::main()
}
