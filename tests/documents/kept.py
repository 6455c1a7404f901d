"""Text that must come out of a translation unchanged."""

KEPT = [
    *("%s", "%1$s", "%(name)s", "%.2f", "%02d", "%lld", "%@", "%1", "%%", "%PATH%", "&nbsp;"),
    *("{name}", "{0}", "{}", "{{a.b}}", "${user}", "%{count}", "$USER", "{% if x %}", "{0:N2}"),
    *("<b>", "</b>", '<a href="x. Y">', "<br/>", "<0>", "[b]", r"{\an8}", "`ls -l`"),
    *(
        "https://a.example/x?y=1&z=2",
        "www.example.com",
        "https://a.example/A_(b)",
        "jo.b@example.org",
    ),
    *("283.82", "$1,200.50", "42%", "12:30", "2024-05-01", "-5", "3rd", "#12", "٣٤"),
    *("XK-4821", "A4", "v2.0.1", "4K", "snake_case", "😀", "👩🏽‍🚀", "🇫🇷", "1️⃣"),
    *("%n", "%,d", "%<PRIu64>", "%#@n@", "%name%", "%<count>d", "%1$@", "%-d", "%1!d!", "%Y"),
    *("$1", "[[name]]", "<%= name %>", "$t(menu.help)", "*|FNAME|*", "{0:{width}}", "((name))"),
    *("dd/MM/yyyy", "HH:mm", "yyyy-MM-dd", "MMM d, yyyy", "h:mm a", "dd.MM.yy", "YYYY"),
    *("report.txt", "example.com/help/start", "/usr/bin", "~/.config/x", r"C:\Users\me", "*.txt"),
    *("src/main/java", "../up", "main.c", "userName", "a::b", "size=big", "run()", "Ctrl+Shift+S"),
    *("-$40", "\u2212€200", "$-40", "<code>rm the file</code>", '<i translate="no">a <i>b</i></i>'),
]
