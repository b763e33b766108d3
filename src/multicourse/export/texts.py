"""Everyday text of many kinds, on which an int8 export is fitted and judged. It holds nothing of the user's."""

TEXTS = (
    "My card was declined at the petrol station this morning.",
    "How do I change the delivery address for order 48213?",
    "The soup was superb, but we waited forty minutes for the bill.",
    "turn the kitchen lights off at ten",
    "A man is playing a guitar on a crowded platform.",
    "Two dogs are running through the snow.",
    "what's the weather like in lisbon tomorrow",
    "Absolutely dreadful. It broke after two days and nobody answers my emails!",
    "Shares in the shipping group fell 4.2% on Tuesday, after it cut its forecast for the third quarter.",
    "Maria Okafor, who chairs the water board in Leeds, told reporters that the repairs would cost £3 million.",
    "Thanks!",
    "Cancel my subscription",
    "The patient was given 20 mg of prednisolone daily, and the rash cleared within a week.",
    "Either party may end this agreement with thirty days' written notice, unless section 7 applies.",
    "lol that ending made no sense at all, still loved it though 😂",
    "Who built the first bridge across the river, and when?",
    "The server returns error 502 whenever the upload exceeds 10 MB; see /var/log/proxy for the trace.",
    "Preheat the oven to 180 degrees, then fold the flour into the eggs a spoonful at a time.",
    "Die Lieferung kam pünktlich an, aber die Verpackung war beschädigt.",
    "Je voudrais réserver une table pour quatre personnes ce soir.",
    "¿Cuánto cuesta el billete de tren a Valencia?",
    "Filmen er altfor lang, men skuespillerne gjør en god jobb.",
    "这家酒店很干净。服务也很好。",
    "Поезд опоздал на полчаса.",
    "United equalised in the 88th minute, and won the shoot-out 5-4.",
    "It is a slow, tender film that trusts its audience more than most.",
    "The village lies at the foot of a limestone ridge, about twelve kilometres from the coast. It was first mentioned "
    "in a tax register of 1342, when it had a mill, a chapel and nineteen households. Most of the old houses burned "
    "down in 1871. The railway arrived six years later, and with it a brickworks, which employed half of the men until "
    "it closed after the war. Today most people commute to the city, and the station has become a museum.",
    "She had not meant to stay so long. The rain had stopped, the street was filling with people again, and still she "
    'sat by the window with the letter in her lap. "You could simply tell him," her sister had said, as if that were '
    "a thing that anyone had ever simply done. At last she folded the page, paid for the coffee that had gone cold, "
    "and walked the long way home, past the harbour.",
    "We measured how quickly seedlings of three species recover from drought. Plants were grown in identical pots, and "
    "water was withheld for 5, 10 or 15 days. Recovery depended more on the depth of the roots than on the area of the "
    "leaves (p < 0.01), which suggests that current models overstate the risk to young forests. Further work should "
    "test whether the effect holds in the field.",
    "Hello, I ordered a blue jacket in size M on 14 March and received a green one in XL. I have already sent it back "
    "with the label that you provided, but the refund has not appeared on my account. Could you please check what "
    "happened, and let me know whether the right jacket is still in stock? I need it before my trip next Friday. Kind "
    "regards, Tom",
    "The council voted by 31 to 12 to close the old town to cars from next spring. Shopkeepers fear they will lose "
    "customers to the retail park, while parents and doctors have campaigned for the change for years. The mayor "
    "promised more buses, free parking at the edge of town, and a review after eighteen months.",
    "To install the filter, first switch off the pump and close both valves. Unscrew the housing by hand, remove the "
    "cartridge, and rinse the bowl with clean water. Check that the rubber seal is not cracked. Insert the new "
    "cartridge with the arrow pointing upwards, and do not overtighten the lid, or it will leak.",
)
FITTING, JUDGING = TEXTS[::2], TEXTS[1::2]
