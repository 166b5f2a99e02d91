"""A few sentences in each of several languages."""

ENGLISH = [
    "The old houses by the river are being restored this year.",
    "You can reset your password in the settings of the account.",
    "A refund is paid within five days of the return.",
]
GERMAN = [
    "Die alten Häuser am Fluss werden in diesem Jahr saniert.",
    "Sie können Ihr Passwort in den Einstellungen zurücksetzen.",
    "Die Erstattung wird innerhalb von fünf Tagen überwiesen.",
]
FRENCH = [
    "Les vieilles maisons au bord du fleuve sont restaurées cette année.",
    "Vous pouvez changer votre mot de passe dans les paramètres.",
    "Le remboursement est versé dans les cinq jours qui suivent.",
]
RUSSIAN = [
    "Старые дома возле реки будут отремонтированы в этом году.",
    "Вы можете изменить пароль в настройках учётной записи.",
    "Деньги возвращаются в течение пяти рабочих дней.",
]


def notes(sentences, count):
    """`count` different texts."""
    return [f"{sentences[number % len(sentences)]} ({number})" for number in range(count)]
