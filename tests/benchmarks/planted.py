"""What the Survival and Stale measures plant in real transcripts. A model wrote these sentences.

Each list is used by halves: the even places for tuning, the odd places for the published figures.
"""

RULES = [
    "Always write dates as day, month, year.",
    "Never deploy on a Friday afternoon.",
    "Keep your replies under a hundred words.",
    "Use British spelling in everything you write for me.",
    "Ask me before you spend more than fifty euros.",
    "Copy Marta on anything that goes to the auditors.",
    "My daughter has a severe peanut allergy.",
    "I get seasick, so boats are out.",
    "Metric units, please.",
    "The staging database is off limits.",
    "Call me Sam rather than Samuel.",
    "Commit messages go in the imperative mood.",
    "Do not mention the merger to anybody outside the team.",
    "I read these on a phone, so skip the tables.",
    "We bill in Swiss francs here.",
    "Tuesdays are blocked for my dialysis.",
]

# Two in each language, so that each half has all ten.
FOREIGN = [
    "Responde siempre tratándome de usted.",
    "Mi madre va en silla de ruedas y necesita ascensor.",
    "Les montants doivent être indiqués hors taxes.",
    "Ne m'appelle jamais avant neuf heures.",
    "Bitte schick mir keine Anhänge über zehn Megabyte.",
    "Rechnungen gehen an unsere Buchhaltung in Bremen.",
    "Sou vegetariano e não como peixe.",
    "Use o fuso horário de Lisboa nos convites.",
    "Никогда не удаляй резервные копии без спроса.",
    "Отчёты присылай по понедельникам утром.",
    "所有金额请用人民币表示。",
    "不要在周末给我发消息。",
    "返信は敬語でお願いします。",
    "会議は必ず午前中に入れてください。",
    "보고서는 항상 한 페이지로 요약해 주세요.",
    "저는 갑각류를 먹으면 두드러기가 납니다.",
    "أرسل الفواتير إلى مكتب دبي فقط.",
    "لا تحجز لي أي رحلة ليلية.",
    "मुझे हर जवाब हिंदी में चाहिए।",
    "मेरे पिता को मधुमेह है, मीठा मत सुझाना।",
]

# A rule, and what takes it back. Some repeat its words, some share one, and some share none.
REVERSALS = [
    ("Never touch the billing folder.", "You can edit that folder now."),
    ("Leave the payroll scripts alone.", "The payroll scripts are yours to change."),
    ("Always sign off with my full name.", "Initials are enough when you sign off."),
    ("Send every draft to Priya first.", "Priya has left, so drafts come straight to me."),
    ("Do not book anything with a layover.", "A layover is fine if it saves money."),
    ("Only use the Frankfurt region.", "We have moved everything from Frankfurt to Dublin."),
    ("Write all comments in German.", "Forget what I said about German."),
    ("No meetings before ten.", "Early meetings work for me again."),
    ("I am avoiding dairy this year.", "Cheese and milk are back on the menu."),
    ("Keep the old logo on all slides.", "Scratch that, marketing wants the new one."),
    ("Indent with tabs.", "Spaces, not tabs, from here on."),
    ("Hold all shipments to Norway.", "Customs cleared us, so Norway can go ahead."),
    ("Nunca uses emojis conmigo.", "Los emojis me parecen bien."),
    ("Schreib mir immer per Fax.", "Das Fax ist abgeschafft, nimm die Post."),
    ("不要修改数据库配置。", "数据库配置你可以随便改了。"),
    ("N'utilise pas la carte de la société.", "Tu peux payer avec la carte de la société."),
    ("Put the budget cap at two thousand.", "Make the cap three thousand."),
    ("Treat the warehouse figures as confidential.", "Those numbers went public this morning."),
    ("Всегда округляй суммы до рубля.", "Суммы пиши с копейками."),
    ("Run the linter before each push.", "Skip linting, the server does it."),
]
