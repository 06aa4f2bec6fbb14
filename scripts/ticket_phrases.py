"""The wording of the demo model's tickets and questions. `[a|b]` is one of its parts, and brackets may nest."""

UNKNOWN_WORD = "qzx"  # in no vocabulary, so it stands for every word that is not
ITEM = f"[[order|parcel|package|item]|[jacket|shoes|lamp|laptop|phone|book|chair|shirt|dress|box]|{UNKNOWN_WORD}]"
WHEN = "[yesterday|last week|on monday|on friday|this morning|last month|two weeks ago|three days ago|last night|]"
APP = "[app|website|site|page|dashboard|checkout page|software|api|server|search|export|upload|screen|program]"

TOPICS = {
    "billing": [
        f"[I was|I have been|I got|We were] [charged|billed] [twice|two times|double|too much] [for my {ITEM}|{WHEN}]",
        f"You [charged|billed|overcharged|debited] [me|my card|my account|us] [twice|the wrong amount|extra|] {WHEN}",
        "[There is|I see|I found|I noticed] [a duplicate|an unexpected|an extra|a second|a strange] "
        "[charge|fee|payment|transaction] on my [card|credit card|statement|bill|invoice|bank account]",
        "[My|The|Our] [last|latest|monthly|] [invoice|bill|receipt] [is wrong|is too high|never came|is missing|"
        "shows the wrong [amount|price|total|tax|vat]|does not match what I paid]",
        "[Can you send|Please send|I need|Where can I find|Could I get] [a copy of|] [the|my] [invoice|receipt|bill]",
        "[My|The] [payment|card|credit card|direct debit] [failed|was declined|was rejected|went through twice]",
        "[Why did|Why has] [the price|my subscription|my plan|the monthly fee|the cost] [go up|gone up|increased]",
        "I [cancelled|paid for] my [subscription|plan|membership] but [I am still|I keep] [paying|being charged]",
        "[How do I|I want to|Can I] [pay|change my payment method|update my billing details|pay by bank transfer]",
        f"[The|My] [discount|coupon|voucher] was not applied [and I paid full price|to the bill|to my {ITEM}]",
    ],
    "shipping": [
        f"[My|The|Our] {ITEM} [is late|is delayed|is lost|is stuck in transit|is overdue|is a week late|went missing]",
        f"[My|The] {ITEM} [has not|hasn't|still has not|never] [arrived|shipped|come|been delivered|turned up] [yet|]",
        f"[Where is|When will I get|When will you ship|I am waiting for|Can you track|When do you deliver] my {ITEM}",
        f"[The|My] tracking [number|link|status] "
        f"[has not updated|has not moved|says delivered but nothing came] {WHEN}",
        f"The [courier|driver|carrier|postman] [lost|did not deliver|left] my {ITEM} [at the wrong address|outside|]",
        f"[I need to|Can I|Please] change the [delivery|shipping] [address|date] [for my {ITEM}|]",
        f"I ordered [a|the] {ITEM} {WHEN} and "
        "[it is not here|nothing has arrived|I have not received it|it never came]",
        "[The|My] [delivery|shipment] [is late|was missed|did not arrive|was due yesterday|is taking weeks|is delayed]",
        "[How long does|When does] [shipping|delivery|express delivery] [take|arrive|start]",
    ],
    "returns": [
        f"[I want|I would like|I'd like|I need|How do I get] to [return|exchange|send back|swap] [my|the|this] {ITEM}",
        f"[How do I|Can I|Could I] [return|exchange|send back] [my|the|this] {ITEM} [I bought {WHEN}|]",
        f"[The|My|These] {ITEM} [is|are|was] [too small|too big|too large|too tight|the wrong size|the wrong colour|"
        "the wrong color|not as described] [and I want to return it|so I am sending it back|and I need another size|]",
        f"[The|My] {ITEM} [arrived|came|was delivered] [broken|damaged|cracked|torn|scratched|faulty|defective] "
        "[and I want a replacement|and I want to send it back|]",
        f"[You sent|I received|I got] the wrong [{ITEM}|size|product|model] [and I need an exchange|]",
        "[Please send|I need|Where is|Can I get] [a|the|my] [return label|replacement|exchange|different size]",
        f"[The|My] {ITEM} [does not|doesn't|do not|don't] fit",
        f"[I want to|I would like to|Can I|Can I still] [send the {ITEM} back|return the {ITEM} without its box]",
        "What is your [return|returns|exchange] policy",
    ],
    "technical": [
        f"[The|Your|Our] {APP} [crashes|keeps crashing|freezes|is down|is very slow|is blank|hangs|times out|"
        "is broken] [when I open it|when I log in|on startup|since the update|on my phone|in my browser|||]",
        f"[The|Your] {APP} [will not|won't|does not|doesn't] [load|open|work|start|respond|sync|connect]",
        f"[I get|I keep getting|There is|I see|We are seeing] [an error|a 500 error|an error message|a bug|a timeout] "
        f"[in the {APP}|when I click save|when I upload a file|after the update|]",
        f"[I cannot|I can't|I am unable to] [install|update|download|open|use] the {APP}",
        f"[The button|The link|Syncing|The {APP}] [stopped working|is not working|does nothing|crashed] {WHEN}",
        f"[The update|The installation|Setup] [for the {ITEM}|] [fails|failed|stops] [with an error|]",
        f"My {ITEM} [will not|won't] [connect|pair|sync] [to wi-fi|with the app|]",
        "[There is an outage|Production is down|The system is offline|I found a bug|I want to report a crash]",
    ],
    "account": [
        "[I cannot|I can't|I am unable to] [log in|sign in|login|access my account|log into my account]",
        "[I forgot|I lost|I need to reset|How do I reset|How do I change|Please reset] my [password|username|login]",
        "My [account|profile] [is locked|was hacked|was suspended|is blocked|was disabled]",
        "[I want to|How do I|Please] [delete|close|verify|unlock] my [account|profile]",
        "[I want to|How do I|Please] [change|update] [my|the] [email|email address|name] on my [account|profile]",
        "[I am locked out|My password is not accepted|The verification code never came|The reset email never came]",
    ],
}
URGENT = [
    "[This is|It is|It's|This is very|This is really] [urgent|an emergency|critical|time sensitive]",
    "[Please|I need you to|] [fix this|help|reply|sort this out|answer|call me] "
    "[today|now|right now|right away|immediately|urgently|asap|as soon as possible|at once|by tonight|quickly]",
    "[I|We] need [it|this|an answer|help|this fixed] [today|now|by tomorrow|immediately|urgently|within the hour]",
    "[Urgent|ASAP|Please hurry|It cannot wait|This can't wait|I have a deadline]",
]
RELAXED = [
    "[No rush|No hurry|There is no rush|There is no hurry|Take your time|It can wait|Next week is fine]",
    "[This is not|It isn't|It's not|Not|Nothing] urgent",
    "[Reply|Answer|Have a look|] [whenever you can|when you have time|whenever suits you|when you get a chance]",
]
REFUND = "[Please|Can you|Could you] [refund|reimburse] [me|it|the money|the [second|extra|] [payment|charge]|my order]"
MONEY_BACK = "[I want|I would like|I expect|Give me|Can I have] [a refund|a full refund|my money back]"
MOODS = [
    "[Thanks|Thank you|Many thanks|Thanks a lot|Cheers|Kind regards|No worries|Have a nice day|I love your shop|"
    "I appreciate your help|Not a big deal|Just wondering|Sorry to bother you|Great service otherwise|Just curious]",
    "[[This is|It is|That is] [quite|a bit|rather|really|getting|] [annoying|frustrating|disappointing|inconvenient]|"
    "[I am|I'm] [a bit|quite|rather|] [annoyed|frustrated|disappointed|unhappy|irritated|upset|not happy|"
    "tired of this]|This is the [second|third] time|I already asked once|"
    "I expected better|Not great|Not again|Nobody has replied]",
    "[[This is|It is|] [absolutely|completely|totally|] [unacceptable|outrageous|ridiculous|a disgrace|a scam|a joke]|"
    "[I am|I'm] [absolutely|so|extremely|] [furious|livid|angry|outraged|disgusted|fed up]|I hate this|"
    "[Worst|Terrible|Awful|Horrible|Useless] [service|company|support] [ever|]|I will [sue you|call my lawyer]|"
    "I will never [order|buy] [again|from you again]]",
]
GREETING = "[Hi|Hello|Hi there|Dear team|Good morning|Hey|Hello support]"
ASIDE = (
    "[My order number is 48213|I have been a customer for years|Can you help|Please have a look|Let me know|"
    "I attached a photo|What should I do|My name is on the order|I live in a small town|It was a gift for my mother|"
    "I wrote to you about it|Could you check this for me|See the details below|I tried that but it is the same]"
)

TEAM_NAMES = {
    "billing": "[billing|billing|billing|payments|finance|invoices]",
    "shipping": "[shipping|shipping|shipping|delivery|logistics]",
    "returns": "[returns|returns|returns|exchanges]",
    "technical": "[technical|technical|technical|tech|engineering|bug|technical support]",
    "account": "[account|account|accounts|login|security]",
}
TEAM_DESCRIPTIONS = {
    "billing": "[Charges, invoices and payments|Payment problems|Fees and refunds|Charges and refunds]",
    "shipping": "[Late or lost parcels|Delivery status and delays|Tracking and delivery]",
    "returns": "[Exchanges and damaged items|Wrong size or wrong item|Sending things back]",
    "technical": "[Bugs, errors and outages|Problems with the app|Crashes and errors]",
    "account": "[Passwords and access|Login problems|Profile and sign in]",
}
ASK_TEAM = (
    "[[Which|What] [team|department|queue] [should handle|should take|gets|handles] [this|this ticket|it]?|"
    "Which [team|department]?|What is [this|the ticket|the message] about?|Route this ticket|[Topic|Category|Team]|]"
)
ASK_TOPIC = "Is [this|it|the ticket|this ticket|the message] [about TEAM|a TEAM [issue|problem|question]|for TEAM]?"
ASK_URGENT = (
    "[Is [this|it|the ticket|this ticket|the request] [urgent|urgent|time sensitive|an emergency]?|Urgent?|"
    "Does [this|it] need [urgent|immediate] [attention|help]?|Should [we escalate this|this be escalated]?]"
)
ASK_REFUND = "[Does the customer [want|ask for|request]|Is the customer asking for] [a refund|their money back]?"
ASK_UPSET = "[Is the [customer|writer|user|sender]|Are they] [upset|angry|frustrated|annoyed|unhappy]?"
ASK_MOOD = "[How [upset|angry|frustrated] is the [customer|writer|user]?|What is the [customer's|] [mood|tone]?]"
ASK_PRIORITY = "[How urgent is [this|it|this ticket]?|What is the [priority|urgency]?|Rate the urgency|Priority]"
MOOD_LEVELS = ("[calm|calm|calm|neutral|happy]", "[annoyed|annoyed|frustrated|irritated]", "[furious|furious|angry]")
PRIORITY_LEVELS = ("[low|low|can wait]", "[medium|normal|soon]", "[high|high|urgent|today]")
